target_sources(_native PRIVATE bindings.cc driver.cc launcher.cc plan.cc)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
