"""Images in tar and zip archives, read without unpacking any of them under its name."""
