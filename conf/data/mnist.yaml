name: mnist
