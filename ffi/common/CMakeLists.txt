add_sources(
  CPU host_transpose.cc
)
