target_sources(
  linrec
  PRIVATE check_indices.c context.c dispatch.c error.c gradients.c host.c overlap.c plan.c
          reflect.c registry.c segments.c select.c settings.c stage.c tensor.c validate.c view.c
          workspace.c ops/causal_conv.c ops/gated_delta.c ops/rms_norm.c ops/selective_scan.c
          ops/ssd.c ops/token_shift.c ops/wkv4.c)
