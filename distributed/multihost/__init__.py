"""Training with the learner on other nodes of the cluster.

Each learner host is a Ray actor that runs a `Coordinator` in a `LearnerProcess`. In the driver, a
`LearnerGroup` presents them as one `TrainingLoop`.
"""
