"""The release mechanisms: limits on a posterior, the noise, and the certificate."""
