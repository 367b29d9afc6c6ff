name: debiased
