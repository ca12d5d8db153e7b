"""What both methods' models share: layers, checkpoint tensors, devices and the compile cache."""
