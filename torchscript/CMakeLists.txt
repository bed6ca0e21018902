leanops_add_unit(classes.cpp)
