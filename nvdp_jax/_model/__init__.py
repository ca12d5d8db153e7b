"""What users save and load: a model, its receiver and a release."""
