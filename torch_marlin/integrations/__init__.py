"""torch_marlin inside other libraries. Importing one of these modules imports its library."""
