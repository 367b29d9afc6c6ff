defaults:
  - sample_schema
  - common
  - _self_
