"""The local web page on which a person corrects labels and labels new images."""
