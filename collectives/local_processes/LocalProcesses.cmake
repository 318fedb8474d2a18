target_sources(pardev_collectives PRIVATE
  local_processes/attachment.cc local_processes/connect.cc local_processes/links.cc
  local_processes/local_transport.cc local_processes/piece_pool.cc
  local_processes/segment.cc local_processes/socket.cc local_processes/staged_backend.cc
  local_processes/staging.cc)
