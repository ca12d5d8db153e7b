"""The default with reference images: make the activations of the stream look like theirs."""
