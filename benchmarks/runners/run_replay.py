"""Run a replay workload with Covey's replay buffer or with cpprb's.

A step is one row that is sampled from a full buffer into contiguous arrays. cpprb is selected by the option
`calls`: "each round" samples all of a round's batches in one call, and "each batch" makes a call for each.
"""

import time

import numpy as np

from workloads import parse_runner_arguments, report_measurement

EPISODE_STEPS = 1000
FRAME_SHAPE = (84, 84)
STACK_SIZE = 4
VECTOR_OBS_SIZE = 17


def get_action_size(workload):
    return 1 if workload.env == "pixels" else 6


def make_episode(workload, stack_axis, rng):
    """Return the obs, action, reward, done and next_obs of a random episode."""
    obs_count = EPISODE_STEPS + 1
    if workload.env == "pixels":
        frames = rng.integers(256, size=(obs_count + STACK_SIZE - 1, *FRAME_SHAPE), dtype=np.uint8)
        obs = np.stack([frames[offset : offset + obs_count] for offset in range(STACK_SIZE)], stack_axis)
    else:
        obs = rng.random((obs_count, VECTOR_OBS_SIZE), np.float32)
    action = rng.random((EPISODE_STEPS, get_action_size(workload)), np.float32)
    reward = rng.random(EPISODE_STEPS, np.float32)
    done = np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1
    return obs[:-1], action, reward, done, obs[1:]


def make_covey_sampler(workload, rng):
    """Fill Covey's buffer. Return a function that samples rows, and updates their priorities if any."""
    from covey.distributed import TransitionMemory
    from covey.envs import FrameStack, Transition

    frame_stack = FrameStack(STACK_SIZE if workload.env == "pixels" else 1)
    buffer = TransitionMemory(
        workload.capacity, priority_exponent=workload.priority_exponent, stack=frame_stack
    )
    episode = make_episode(workload, stack_axis=1, rng=rng)
    obs, action, reward, done, next_obs = (column[:, None] for column in episode)  # a batch of one env
    rollout = Transition(obs, action, reward, terminated=done, truncated=done, next_obs=next_obs)
    for _ in range(workload.capacity // EPISODE_STEPS):
        buffer.append(rollout)

    def sample_rows(row_count):
        batch, row_ids = buffer.sample((row_count // workload.batch_size, workload.batch_size), rng)
        if workload.priority_exponent:
            buffer.set_priorities(row_ids, rng.random(row_ids.shape))
        columns = (batch.obs, batch.action, batch.reward, batch.terminated, batch.truncated, batch.next_obs)
        return [np.ascontiguousarray(column) for column in columns]

    return sample_rows


def make_cpprb_sampler(workload, rng):
    """Fill cpprb's buffer. Return a function that samples rows, and updates their priorities if any."""
    import cpprb

    if workload.env == "pixels":
        obs_field = {"shape": (*FRAME_SHAPE, STACK_SIZE), "dtype": np.uint8}
    else:
        obs_field = {"shape": VECTOR_OBS_SIZE}
    fields = {"obs": obs_field, "act": {"shape": get_action_size(workload)}, "rew": {}, "done": {}}
    # With vector observations it is faster if it stores next_obs separately.
    vector_fields = fields | {"next_obs": obs_field}
    if workload.env == "pixels":
        buffer = cpprb.ReplayBuffer(workload.capacity, fields, next_of="obs", stack_compress="obs")
    elif workload.priority_exponent:
        buffer = cpprb.PrioritizedReplayBuffer(
            workload.capacity, vector_fields, alpha=workload.priority_exponent
        )
    else:
        buffer = cpprb.ReplayBuffer(workload.capacity, vector_fields)
    obs, action, reward, done, next_obs = make_episode(workload, stack_axis=-1, rng=rng)
    for _ in range(workload.capacity // EPISODE_STEPS):
        buffer.add(obs=obs, act=action, rew=reward, done=done, next_obs=next_obs)
        buffer.on_episode_end()

    def sample_rows(row_count):
        batch = buffer.sample(row_count)
        if workload.priority_exponent:
            buffer.update_priorities(batch["indexes"], rng.random(row_count))
        return batch

    return sample_rows


def main():
    workload, options = parse_runner_arguments()
    make_sampler = make_cpprb_sampler if "calls" in options else make_covey_sampler
    sample_rows = make_sampler(workload, np.random.default_rng(0))
    rows_per_round = workload.batches_per_round * workload.batch_size
    calls_per_round = workload.batches_per_round if options.get("calls") == "each batch" else 1
    round_count = workload.steps // rows_per_round

    start_time = time.time()
    for _ in range(round_count):
        # A round's batches stay allocated until the next round's replace them.
        _batches = [sample_rows(rows_per_round // calls_per_round) for _ in range(calls_per_round)]
    seconds = time.time() - start_time
    report_measurement(start_time, round_count * rows_per_round, seconds, mean_return=None)


if __name__ == "__main__":
    main()
