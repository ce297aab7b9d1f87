"""Makes the requests of one point, from random words or from a dataset. Nothing here sends them."""
