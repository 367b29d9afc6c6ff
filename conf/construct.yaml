defaults:
  - construct_schema
  - common
  - _self_
