target_sources(pardev_collectives PRIVATE
  distributed/agreement.cc distributed/coordinator.cc distributed/coordinator_calls.cc
  distributed/coordinator_transfers.cc distributed/join.cc
  distributed/launch_environment.cc distributed/matcher.cc distributed/membership.cc
  distributed/message.cc distributed/remote_agreement.cc distributed/root_connector.cc
  distributed/roster_member.cc distributed/straggler_probe.cc distributed/transport.cc)
