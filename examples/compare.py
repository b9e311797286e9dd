"""Compare two learning rates, with five seeds each, in one HTML report."""

import covey

for learning_rate in (1e-3, 1e-4):
    output_directory = f"sweep/{learning_rate}"
    covey.train("ppo", "jax/CartPole", learning_rate=learning_rate, seeds=range(5), out=output_directory)
print("Open", covey.report("sweep", out="sweep/report.html"))
