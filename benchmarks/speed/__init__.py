"""Speed, as ratios within one run: python -m benchmarks.speed [functions] [commands] [memory] [watch]"""
