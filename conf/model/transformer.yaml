name: transformer
