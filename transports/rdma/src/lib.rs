//! RDMA devices, connections and their life cycle.
