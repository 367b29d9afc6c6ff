defaults:
  - report_schema
  - common
  - _self_
