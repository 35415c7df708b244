"""Values that are computed element by element, and the kernel that stores them."""
