"""Read sets of images as uint8 arrays of shape `(N, H, W, C)`, and write image samples.

Read the modules in this order:

1. `conversion`: from an array of any layout and dtype to uint8 images of one size.
2. `decoding`: one image file as 8-bit pixels, with its EXIF orientation applied.
3. `directories`: a directory of image files, with labels from its subdirectories.
4. `standard_datasets`: scikit-learn's digits, MNIST, Fashion-MNIST, CIFAR-10 and CelebA.
5. `writing`: samples as PNG files.
"""
