name: resnet_softplus
