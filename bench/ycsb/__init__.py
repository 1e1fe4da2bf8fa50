"""YCSB (Cooper et al., SoCC 2010) on the targets: workloads, builds, measurements, figures."""
