"""Classification: name one label of a text, or several."""
