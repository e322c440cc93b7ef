"""From what a user holds to a checked batch, and from a block of that batch to checked values."""
