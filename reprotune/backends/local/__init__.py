"""The back end that trains in this process, on packed trees."""
