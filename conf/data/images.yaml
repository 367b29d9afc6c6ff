name: images
