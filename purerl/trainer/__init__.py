"""One iteration of training as a pure function, and the pieces that it is made of."""
