name: sinkhorn
