# A backbone from timm, downloaded once from Hugging Face.
family: pretrained
name: auto  # any timm CNN, such as resnet18.tv_in1k; auto: the recipe's
weights: null  # a .safetensors file to use in place of the download
depths: auto  # what the head reads: the last layer, or several stages; auto: whichever is better
arguments: {}  # for timm.create_model, such as {drop_path_rate: 0.1}
