# Your own nn.Module. It is built with the number of classes, is given normalised images
# [batch, 3, size, size], and returns one score for each class.
family: custom
module: network:Network  # the class Network in network.py, in the project folder
arguments: {}  # its keyword arguments
