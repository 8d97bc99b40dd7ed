linrec_add_part(
  linrec_core
  compose.c context.c dispatch.c error.c execute.c fork.c gradients.c history.c host.c indices.c
  overlap.c plan.c portion.c portion_time.c portions.c reflect.c registry.c request.c rounds.c
  schema.c select.c sequences.c settings.c simple_op.c sizes.c stage.c summary.c system.c tensor.c
  training_rounds.c validate.c view.c workspace.c
  families/quantised.c families/recurrence.c families/segments.c
  ops/causal_conv.c ops/gated_delta.c ops/gated_delta_mixer.c ops/gated_linear.c ops/linear.c
  ops/mamba2.c ops/rms_norm.c ops/selective_scan.c ops/ssd.c ops/token_shift.c ops/wkv4.c
  serving/cache.c serving/cache_batch.c serving/cache_bind.c serving/cache_export.c
  serving/cache_requests.c serving/cache_slots.c serving/checksum.c serving/shard.c
  serving/shard_finish.c)
