"""The release mechanisms: limits on a posterior, the noise, and the certificate.

To add one, write a subclass of `limits.Limits` in a new file, and list it in `mechanisms._KINDS`.
"""
