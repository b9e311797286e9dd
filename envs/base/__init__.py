"""Building blocks for all envs: spaces, actions, masks, frame stacks, seeding and `Transition`."""
