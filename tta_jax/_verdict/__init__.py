"""Whether a changed model is better than its source, judged without labels from one noisy sum."""
