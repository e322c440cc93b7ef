"""Several processes, or ranks: summing their states, and keeping out the rows that they would count twice."""
