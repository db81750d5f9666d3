"""Which model a run means, and how messages become its tokens."""
