"""What the families are made of, in terms of the builder: views, gathers, sums and pooling."""
