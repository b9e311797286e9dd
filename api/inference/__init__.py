"""Using a trained policy: loading, evaluating and recording it. Also checking an env with random actions."""
