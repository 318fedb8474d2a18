target_sources(pardev_collectives PRIVATE nccl/no_nccl.cc)
