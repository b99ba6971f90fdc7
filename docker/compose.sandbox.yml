# Lets bubblewrap make its namespaces in the verify workers, which `evaluate` needs. It adds no capability.
services:
  verify:
    security_opt: [seccomp=unconfined, apparmor=unconfined]
