name: celeba
