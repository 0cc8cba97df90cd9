# Chooses between pretrained and fastnet from the images, or tries both, and says which.
family: auto
name: auto  # naming a timm backbone, or its weights, chooses pretrained
weights: null
depths: auto  # what the head reads: the last layer, or several stages; auto: whichever is better
arguments: {}  # for timm.create_model, such as {drop_path_rate: 0.1}
