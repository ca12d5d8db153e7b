"""The default method, whose settings follow from public facts."""
