"""Replay buffers, and the samplers that produce a learner's batches from rollouts or an offline dataset.

DQN and SAC use `TransitionMemory` (`replay_buffer`). `ReplayMemory` (`ring_buffer`) is a general buffer
of rows, which is exported for user code.
"""
