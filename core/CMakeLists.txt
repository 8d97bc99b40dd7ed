linrec_add_part(
  linrec_core
  cache.c cache_batch.c cache_export.c cache_slots.c check_indices.c checksum.c
  compose.c context.c dispatch.c error.c fork.c gradients.c
  host.c overlap.c plan.c recurrence.c reflect.c registry.c segments.c select.c settings.c shard.c
  sizes.c stage.c tensor.c validate.c view.c workspace.c
  ops/causal_conv.c ops/gated_delta.c ops/linear.c ops/mamba2.c ops/rms_norm.c
  ops/selective_scan.c ops/ssd.c ops/token_shift.c ops/wkv4.c)
