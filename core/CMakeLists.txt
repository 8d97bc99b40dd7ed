target_sources(
  linrec
  PRIVATE check_indices.c context.c dispatch.c error.c host.c overlap.c plan.c reflect.c
          registry.c select.c settings.c stage.c tensor.c validate.c view.c workspace.c
          ops/gated_delta.c)
