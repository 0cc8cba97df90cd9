# convline's own network for small images, trained from scratch.
family: fastnet
width: auto  # a factor on the number of filters; auto: the recipe's
