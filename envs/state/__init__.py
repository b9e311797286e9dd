"""Saving and restoring the state of Python envs.

A snapshot is the difference between the envs' object graph and that of newly constructed envs, with a digest
of everything else. A restore writes the difference into new envs, and names whatever has another digest.

- Entry points: `batch_snapshot` for a chunk, and `shared_state` for class attributes and globals.
- Saving and verifying: `state_tracker`, which reads a `state_graph` with `graph_reader`, stores it with
  `graph_delta`, and writes it with `graph_writer`, `object_resolver` and `value_decoder`. `env_code` decides
  which classes and globals belong to the env.
- What is carried: `plain_values`, `object_kinds` and `library_objects`, and for large arrays `array_blocks`
  and `write_tracking`.
- What is only compared: `opaque_objects` and `set_order`. What is left out: `library_caches`.
- State outside Python objects: `file_watcher` and `native_libraries`.
- Simulators: `state_accessors` for `get_state` and `set_state`, and otherwise `episode_replay`.
"""
