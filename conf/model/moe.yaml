name: moe
