name: cascade
